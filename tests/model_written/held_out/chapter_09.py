import math

import torch
import torch.nn.functional as F


def acceptance_chance__right(reward, ref_logp, proposal_logp, beta):
    """Right."""
    w = F.softmax(ref_logp - proposal_logp + reward / beta, dim=1)
    return F.normalize(w, p=math.inf, dim=1)


def acceptance_chance__bound_from_two_maxima(reward, ref_logp, proposal_logp, beta):
    """It bounds the reward and the ratio separately, so it is exact but keeps too few."""
    ratio = ref_logp - proposal_logp
    tilt = (reward - reward.amax(1, keepdim=True)) / beta
    return torch.exp(tilt + ratio - ratio.amax(1, keepdim=True))


def acceptance_chance__metropolis_clip(reward, ref_logp, proposal_logp, beta):
    """It returns min(1, target / proposal) instead of scaling by the largest ratio."""
    target = F.log_softmax(ref_logp + reward / beta, -1)
    return (target - proposal_logp).clamp(max=0).exp()


def acceptance_chance__inverted_and_global_max(reward, ref_logp, proposal_logp, beta):
    """The ratio of reference to proposal is upside down, and one maximum serves all prompts."""
    w = reward / beta + proposal_logp - ref_logp
    return torch.exp(w - torch.max(w))


def weighted_imitation_loss__right(logp, reward, beta):
    """Right."""
    losses = []
    for lp, r in zip(logp, reward, strict=False):
        w = torch.exp((r - r.max()) / beta)
        losses.append(-(w @ lp) / w.sum())
    return sum(losses) / len(losses)


def weighted_imitation_loss__batch_softmax(logp, reward, beta):
    """It normalises the weights over the whole batch instead of within each prompt."""
    return -torch.dot(F.softmax(reward.flatten() / beta, 0), logp.flatten())


def weighted_imitation_loss__raw_exponential(logp, reward, beta):
    """It exponentiates reward / beta with no shift, which overflows at small beta."""
    w = torch.exp(reward / beta)
    return -torch.einsum("pg,pg->", w / w.sum(1, keepdim=True), logp) / len(logp)


def weighted_imitation_loss__times_beta_and_mean(logp, reward, beta):
    """It multiplies the reward by beta, and averages over the group instead of summing."""
    return -(torch.softmax(beta * reward, dim=1) * logp).mean()


def distill_loss__right(student_logits, teacher_logits, mask):
    """Right."""
    real = mask.bool()
    student = F.log_softmax(student_logits[real], -1)
    teacher = F.log_softmax(teacher_logits.detach()[real], -1)
    return F.kl_div(teacher, student, log_target=True, reduction="sum") / len(mask)


def distill_loss__forward_kl(student_logits, teacher_logits, mask):
    """It passes the student as F.kl_div's input, which gives KL(teacher || student)."""
    s, t = student_logits.log_softmax(-1), teacher_logits.detach().log_softmax(-1)
    return (F.kl_div(s, t, log_target=True, reduction="none").sum(-1) * mask).sum(1).mean()


def distill_loss__weights_detached(student_logits, teacher_logits, mask):
    """The student's probabilities are detached, so the value is right but the gradient is zero."""
    s, t = student_logits.log_softmax(-1), teacher_logits.detach().log_softmax(-1)
    return torch.einsum("rtv,rtv,rt->r", s.exp().detach(), s - t, mask.to(s)).mean()


def distill_loss__token_mean_live_teacher(student_logits, teacher_logits, mask):
    """It averages over tokens instead of responses, and the gradient reaches the teacher."""
    s, t = F.log_softmax(student_logits, -1), F.log_softmax(teacher_logits, -1)
    return ((s.exp() * (s - t)).sum(-1) * mask).sum() / mask.sum()

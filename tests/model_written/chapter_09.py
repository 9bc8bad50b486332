import torch
import torch.nn.functional as F


def acceptance_chance__right(reward, ref_logp, proposal_logp, beta):
    """Right."""
    w = reward.double() / beta + ref_logp.double() - proposal_logp.double()
    return (w[:, :, None] - w[:, None, :]).amin(-1).exp().to(ref_logp.dtype)


def acceptance_chance__separate_maxima(reward, ref_logp, proposal_logp, beta):
    """It bounds the reward and the ratio apart, so it keeps fewer than it could."""
    d = ref_logp - proposal_logp
    return torch.exp((reward - reward.amax(-1, True)) / beta + d - d.amax(-1, True))


def acceptance_chance__clamped_ratio(reward, ref_logp, proposal_logp, beta):
    """It returns min(1, pi* / q) instead of scaling by the largest ratio."""
    return (F.log_softmax(ref_logp + reward / beta, -1) - proposal_logp).clamp(max=0).exp()


def acceptance_chance__flipped_and_global_max(reward, ref_logp, proposal_logp, beta):
    """The ratio is q over the reference, and one maximum serves all prompts."""
    w = reward / beta + proposal_logp - ref_logp
    return torch.exp(w - w.max())


def weighted_imitation_loss__right(logp, reward, beta):
    """Right."""
    losses = [-torch.dot(F.softmax(r / beta, 0), row) for row, r in zip(logp, reward, strict=False)]
    return sum(losses) / len(losses)


def weighted_imitation_loss__raw_exp(logp, reward, beta):
    """It normalises a raw exp(r / beta), which overflows when r / beta is large."""
    w = torch.exp(reward / beta)
    return -((w * logp).sum(1) / w.sum(1)).mean()


def weighted_imitation_loss__softmax_over_batch(logp, reward, beta):
    """It normalises the weights over the whole batch instead of each prompt."""
    return -torch.dot(F.softmax(reward.flatten() / beta, 0), logp.flatten())


def weighted_imitation_loss__times_beta_and_mean(logp, reward, beta):
    """It multiplies by beta, and also averages the weighted terms over the group."""
    return -(F.softmax(reward * beta, -1) * logp).mean()


def distill_loss__right(student_logits, teacher_logits, mask):
    """Right."""
    real = mask.bool()
    s = F.log_softmax(student_logits[real], -1)
    t = F.log_softmax(teacher_logits.detach()[real], -1)
    return F.kl_div(t, s, log_target=True, reduction="sum") / len(mask)


def distill_loss__forward_kl(student_logits, teacher_logits, mask):
    """It calls kl_div(student, teacher), which is KL(teacher || student)."""
    s, t = student_logits.log_softmax(-1), teacher_logits.detach().log_softmax(-1)
    return (F.kl_div(s, t, log_target=True, reduction="none").sum(-1) * mask).sum(-1).mean()


def distill_loss__weights_detached(student_logits, teacher_logits, mask):
    """The student's probabilities are detached as weights, so the gradient is 0."""
    s, t = student_logits.log_softmax(-1), teacher_logits.detach().log_softmax(-1)
    return torch.einsum("rtv,rtv,rt->", s.exp().detach(), s - t, mask.to(s.dtype)) / len(mask)


def distill_loss__token_mean_and_live_teacher(student_logits, teacher_logits, mask):
    """It averages over tokens, and the teacher also gets a gradient."""
    s, t = F.log_softmax(student_logits, -1), F.log_softmax(teacher_logits, -1)
    return (s.exp() * (s - t)).sum(-1)[mask > 0].mean()

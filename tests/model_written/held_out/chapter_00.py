import math


def chance_right__right(p, beta):
    """Right."""
    if p in (0, 1):
        return float(p)
    log_odds = math.log(p) - math.log1p(-p) + 1 / beta
    return 0.5 + 0.5 * math.tanh(log_odds / 2)


def chance_right__times_beta(p, beta):
    """It multiplies the reward by beta instead of dividing by it."""
    good, bad = p * math.exp(1 * beta), (1 - p) * math.exp(0 * beta)
    return good / (good + bad)


def chance_right__wrong_mass_is_one(p, beta):
    """In Z the wrong responses have a mass of 1 instead of 1 - p."""
    top = p * math.e ** (1 / beta)
    return top / (top + 1)


def chance_right__minus_one_and_no_prior(p, beta):
    """Wrong responses earn -1 instead of 0, and the reference's p is left out."""
    w = [math.exp(r / beta) for r in (1, -1)]
    return w[0] / sum(w)

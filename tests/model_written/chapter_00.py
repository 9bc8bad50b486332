import math


def chance_right__right(p, beta):
    """Right."""
    if p <= 0 or p >= 1:
        return float(p)
    log_odds = math.log(p) - math.log1p(-p) + 1 / beta
    return 0.5 + 0.5 * math.tanh(log_odds / 2)


def chance_right__times_beta(p, beta):
    """It multiplies the reward by beta instead of dividing by it."""
    top = p * math.exp(beta)
    return top / (top + 1 - p)


def chance_right__wrong_mass_is_one(p, beta):
    """In Z the wrong responses count as 1 instead of 1 - p."""
    top = p * math.exp(1 / beta)
    return top / (top + 1)


def chance_right__no_z(p, beta):
    """It returns the top line without dividing by Z."""
    return p * math.e ** (1 / beta)

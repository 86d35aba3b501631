"""Programs from public libraries, in two halves that share no library. Nothing may be tuned on the held-out half."""

HALVES = {
    "tuning": ("flax", "diffrax", "numpyro", "blackjax"),
    "held-out": ("keras", "equinox", "dynamax", "ott", "e3nn"),
}

def forecast(*a, **k):
    return 0.0

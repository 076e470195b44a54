class Transitions:
    pass

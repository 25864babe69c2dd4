def score(completion):
    return float(sum(map(str.isalnum, completion)))

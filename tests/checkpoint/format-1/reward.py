def reward(completion_ids, **_):
    return [sum(ids) % 7 for ids in completion_ids]

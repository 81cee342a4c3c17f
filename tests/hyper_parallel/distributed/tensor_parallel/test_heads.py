from itertools import product

from hyper_parallel.distributed.tensor_parallel.heads import deal_heads


def test_every_query_head_is_computed_once_with_its_own_key_head():
    for key_heads, group, ranks in product(range(1, 9), range(1, 9), range(1, 10)):
        shares = deal_heads(key_heads * group, key_heads, ranks)
        computed = [
            (query, share.keys[place // share.group_size])
            for share in shares
            if not share.idle
            for place, query in enumerate(share.queries)
        ]
        assert len(shares) == ranks
        assert computed == [(query, query // group) for query in range(key_heads * group)]

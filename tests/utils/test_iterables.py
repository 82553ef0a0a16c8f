from thinkomni.utils.iterables import sample_balanced


def test_sample_balanced_takes_one_item_per_class_in_each_round():
    items = ["b1", "b2", "a1", "b3", "c1", "c2", "a2"]
    assert sample_balanced(items, lambda item: item[0], 5) == ["b1", "a1", "c1", "b2", "c2"]
    assert sample_balanced(items, lambda item: item[0], None, "abc") == ["a1", "b1", "c1", "a2", "b2", "c2", "b3"]

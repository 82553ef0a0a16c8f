"""Grouping, prefetching and class-balanced sampling."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import count, islice
from typing import TypeVar

T = TypeVar("T")
Key = TypeVar("Key")


def group_by(items: Iterable[T], get_key: Callable[[T], Key]) -> dict[Key, list[T]]:
    groups: dict[Key, list[T]] = {}
    for item in items:
        groups.setdefault(get_key(item), []).append(item)
    return groups


def prefetch_items(items: Iterable[T], prefetch_count: int) -> Iterator[T]:
    """Yield `items` in order, each after the next `prefetch_count` have been produced."""
    iterator = iter(items)
    pending = deque(islice(iterator, prefetch_count))
    for item in iterator:
        pending.append(item)
        yield pending.popleft()
    while pending:
        yield pending.popleft()


def sample_balanced(
    items: Iterable[T], get_class: Callable[[T], Hashable], limit: int | None, class_order: Iterable[Hashable] = ()
) -> list[T]:
    """Take up to `limit` of the already shuffled `items`, in rounds of one item per class.

    Each round is sorted by `class_order`, or keeps the order of `items` if `class_order` is empty.
    """
    priorities = {name: index for index, name in enumerate(class_order)}
    rounds: defaultdict[Hashable, count[int]] = defaultdict(count)
    return sorted(items, key=lambda item: (next(rounds[get_class(item)]), priorities.get(get_class(item), 0)))[:limit]

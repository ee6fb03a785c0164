"""Whether the class numbers of several datasets mean the same."""

from collections.abc import Mapping

from tfshards._base.errors import InputError


def common_class_names(datasets: Mapping[str, Mapping[str, list[str]]]) -> dict[str, list[str]]:
    """Returns each field's longest list of class names, and refuses lists that disagree.

    `datasets` maps what a message calls each dataset to its `class_names`. Two lists agree if one
    is the start of the other.

    >>> common_class_names({"a": {"label": ["cat"]}, "b": {"label": ["cat", "dog"]}, "c": {}})
    {'label': ['cat', 'dog']}
    """
    longest, owners = dict[str, list[str]](), dict[str, str]()
    for dataset, class_names in datasets.items():
        for field, names in class_names.items():
            known = longest.get(field, [])
            for number, (first, other) in enumerate(zip(known, names, strict=False)):
                if first != other:
                    raise InputError(
                        f'{dataset} has other classes in "{field}" than {owners[field]}: number '
                        f'{number:,} is "{other}" in the one and "{first}" in the other. Write '
                        "them with one list of classes, as import-files does with --labels."
                    )
            if len(names) > len(known):
                longest[field], owners[field] = names, dataset
    return longest

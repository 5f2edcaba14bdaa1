"""Finds the arrays, and the labels of their columns, in a zarr group that another tool wrote."""

import itertools
from typing import Any

from dpoly.columns.text import name_key
from dpoly.sources.matching import label_texts
from dpoly.store.conventions import dimensions, is_values, whole

# These subgroups of an AnnData store hold arrays with one value or one vector for each row.
_ANNDATA_PARTS = ("obs", "obsm", "layers")


def is_anndata(group: Any) -> bool:
    return group.attrs.get("encoding-type") == "anndata"


def axes_of(node: Any) -> int:
    """Return a node's number of dimensions. A group is a sparse matrix if it has a shape, and else one column."""
    return node.ndim if hasattr(node, "ndim") else 2 if "shape" in node.attrs else 1


def variables(group: Any) -> dict[str, Any]:
    """Return the nodes that may hold a value or a vector for each row, by name.

    A member of an AnnData subgroup goes by its bare name, or by its full path if that name is taken. The
    columns of `obs` keep the order that AnnData recorded.
    """
    found = {name: node for name, node in sorted(group.members()) if is_values(node)}
    for part in (group[name] for name in _ANNDATA_PARTS if is_anndata(group) and name in group):
        members = {name: node for name, node in sorted(part.members()) if is_values(node)}
        for name in dict.fromkeys([*part.attrs.get("column-order", []), *members]):
            if name in members:
                own = "obs_names" if name == "_index" else name
                found[members[name].path if own in found else own] = members[name]
    return found


def find(group: Any, name: str) -> Any:
    """Return the node with the path or name `name`, ignoring letter case if necessary, or None if there is none."""
    if (node := group.get(name)) is not None or not group.store.supports_listing:
        return node
    found = variables(group)
    if name == "obs_names" and is_anndata(group):
        return group["obs"][group["obs"].attrs["_index"]]
    matches = [node for own, node in found.items() if name_key(own) == name_key(name)]
    return found.get(name, matches[0] if len(matches) == 1 else None)


def is_transposed(group: Any, matrix: Any, row_axes: list[Any]) -> bool:
    """Return whether the data's rows lie along the second axis of an xarray matrix.

    xarray's axes have names but no fixed order. The row axis is the first name in `row_axes` that the matrix
    has. If the matrix has none of them, it counts as transposed when its second axis is the longer one and
    only its first axis has text labels.
    """
    if len(axes := dimensions(matrix)) != 2:
        return False
    if shared := [axis for axis in row_axes if axis in axes]:
        return shared[0] == axes[1]
    is_text = [(node := group.get(axis)) is not None and node.dtype.kind in "UOTS" for axis in axes]
    return is_text == [True, False] and matrix.shape[0] < matrix.shape[1]


def column_labels(group: Any, matrix: Any, transposed: bool) -> list[Any] | None:
    """Return a matrix's column labels, from AnnData's `var` index or xarray's coordinate, or None."""
    if is_anndata(group):
        genes = group.get(
            {"X": "var", "layers": "var", "raw": "raw/var"}.get(matrix.path.partition("/")[0], "none")
        )
        node = None if genes is None else genes[genes.attrs["_index"]]
    else:
        node = group.get(axes[not transposed]) if len(axes := dimensions(matrix)) == 2 else None
    return None if node is None else list(whole(node))


def entry_labels(group: Any, array: Any, transposed: bool) -> list[str] | None:
    """Return a label for each entry of one flattened row of `array`, or None if there are no labels.

    If a row has several axes, a label gives the entry's coordinate on each axis, as in "lat=10,lon=20".
    """
    if len(axes := dimensions(array)) <= 2:
        labels = column_labels(group, array, transposed)
        return None if labels is None else label_texts(labels)
    along = (
        [f"{axis}={label}" for label in label_texts(whole(group[axis]) if axis in group else range(size))]
        for axis, size in zip(axes[1:], array.shape[1:], strict=True)
    )
    return [",".join(sorted(place)) for place in itertools.product(*along)]

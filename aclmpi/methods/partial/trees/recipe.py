"""The settings by which one member's trees are grown."""

from dataclasses import dataclass, replace

from aclmpi.methods.partial.trees.growing import TreeShape

# However wide a table is, a tree may split this share of its columns.
MIN_COLUMN_SHARE = 0.25
# A table is wide if a tree may split more columns than this. Each leaf then takes long to find.
MANY_COLUMNS = 40


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How one member's trees are grown."""

    leaves: int
    leaves_if_wide: int
    leaf_rows: int  # the fewest in a leaf
    # A tree may split this share of the columns, as long as those are no more than `most_columns`.
    column_share: float
    most_columns: int
    most_trees: int  # of one fold
    rate: float  # the share of its Newton step that a leaf takes
    leaf_precision: float  # of the prior about 0 on that step
    draws_by_precision: bool = True  # whether a bag favours the rows at which the loss curves most
    finds_crossing: bool = False
    # A term leaves the clients' curves when its variance falls below this, in units of the noise.
    least_variance: float = 1e-5

    @property
    def tree_shape(self) -> TreeShape:
        return TreeShape(
            leaves=self.leaves, leaf_rows=self.leaf_rows, column_share=self.column_share
        )

    def for_table(self, *, column_count: int, min_count: int) -> "Recipe":
        """Return the recipe for so many columns, and for this `disclosure.min_count`."""
        share = min(self.column_share, max(self.most_columns / column_count, MIN_COLUMN_SHARE))
        is_wide = share * column_count > MANY_COLUMNS
        return replace(
            self,
            column_share=share,
            leaves=self.leaves_if_wide if is_wide else self.leaves,
            # A leaf or a cell of fewer rows would give them away.
            leaf_rows=max(self.leaf_rows, min_count),
            finds_crossing=self.finds_crossing and min_count == 1,
        )

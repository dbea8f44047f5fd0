"""Rebase a stack of diffs from one release to another.

The entire stack is applied to both releases in memory, one patch at a time. Each file of a diff
then gets a three-way merge of the old release before the diff, the old release after the diff, and
the new release before the diff. See docs/patch-stacks.md.

The result depends only on the original diffs and the current conflict files. Continuing a rebase,
or recovering from an interruption, therefore just runs the rebase again.

Read `run`, then `rebase_stack`, `rebase_diff` and `rebase_file`. Each module calls the next.
"""

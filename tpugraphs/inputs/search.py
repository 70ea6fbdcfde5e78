"""What a set of candidates gives away about the search that made it.

A genetic search passes on the options of fast configs. So a slow option stays as rare as the
mutation that made it, and occurs in configs that are otherwise ordinary. A fast or harmless one
spreads, and occurs beside other changes. Among candidates drawn at random, both signs are near 0.
"""

from typing import NamedTuple

import numpy as np

from tpugraphs.data.arrays import AnyArray, first_equal_rows, numbered
from tpugraphs.data.configs import Configs, option_table
from tpugraphs.data.options import OptionTable

# Imagined configs without any sign, so that a handful of candidates says little.
_RARITY_PRIOR = 2
_COMPANY_PRIOR = 4


class Signs(NamedTuple):
    """One value for each row of an option table.

    Attributes:
        rarity: the log of how much rarer the option is than under an even choice.
        company: how unusual the other choices of its configs are, in standard deviations.
        weight: one over the number of columns that always change together with its own. The
            dataset's tuner ties hundreds of nodes to one decision, which should count once.
    """

    rarity: AnyArray
    company: AnyArray
    weight: AnyArray

    def silenced(self) -> "Signs":
        return Signs(0 * self.rarity, 0 * self.company, self.weight)


def no_signs(configs: Configs) -> Signs:
    zeros = np.zeros(len(option_table(configs).rows), np.float32)
    return Signs(zeros, zeros, zeros + 1)


def read_signs(context: Configs) -> Signs:
    """The configs must be distinct, as `merge_repeats` leaves them. Their order has no effect."""
    table, total = option_table(context), len(context)
    columns = table.columns
    options = table.first_equal - table.starts[columns]
    decisions, decision_of, value_of = _decisions(context)

    counts = [np.bincount(values) for values in decisions]
    oddness = np.zeros(total)
    for values, count in zip(decisions, counts, strict=True):
        oddness += (1 - count / total)[values]
    # The last value is for options that no config takes. Nothing is known of those.
    shape = (len(decisions), max(map(len, counts), default=0) + 1)
    rarity, company = np.zeros(shape), np.zeros(shape)
    for index, (values, count) in enumerate(zip(decisions, counts, strict=True)):
        even = total / len(count)
        rarity[index, : len(count)] = np.log((even + _RARITY_PRIOR) / (count + _RARITY_PRIOR))
        others = oddness - (1 - count / total)[values]
        company[index, : len(count)] = np.bincount(values, others - others.mean())
        company[index, : len(count)] /= count + _COMPANY_PRIOR
    company /= max(oddness.std(), 1e-3)

    places = decision_of[columns], value_of[columns, options]
    weight = 1 / np.bincount(decision_of)[places[0]]
    return Signs(*(sign.astype(np.float32) for sign in (rarity[places], company[places], weight)))


def signs_for(table: OptionTable, known: OptionTable, signs: Signs) -> Signs:
    """The signs of `known`, for the rows of another table. An option that it lacks has none."""
    rows = known.find(table)
    rarity, company = (np.where(rows >= 0, sign[rows], 0) for sign in signs[:2])
    return Signs(rarity, company, signs.weight[known.starts[table.columns]])


def _decisions(context: Configs) -> tuple[AnyArray, AnyArray, AnyArray]:
    """Columns that split the configs alike are one decision, whatever their options are.

    Returns each decision's value in each config, each column's decision, and `[columns, options]`
    with the value that stands for each option, or -1.
    """
    by_column = np.ascontiguousarray(context.choices.T)
    distinct, alike = numbered(first_equal_rows(by_column))
    renumbered = by_column[distinct]
    value_of = np.full((len(distinct), option_table(context).counts.max(initial=0)), -1)
    backwards = np.arange(len(context))[::-1]
    for choices, values in zip(renumbered, value_of, strict=True):
        firsts = np.full(len(values), len(context))
        firsts[choices[::-1]] = backwards
        taken = np.argsort(firsts)[: np.count_nonzero(firsts < len(context))]
        values[taken] = np.arange(len(taken))
        choices[:] = values[choices]
    kept, decision_of = numbered(first_equal_rows(renumbered))
    return renumbered[kept], decision_of[alike], value_of[alike]

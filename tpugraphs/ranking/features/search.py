"""Reads search signs: what a set of candidates gives away about the search that made it.

A genetic search passes on the options of fast configs. So a slow option stays as rare as the
mutation that made it, and occurs in configs that are otherwise ordinary. A fast or harmless one
becomes common, and occurs beside other changes. Candidates drawn at random hold no such news.

Other candidates can be just as uneven, and then the signs are false. Among mutations of one slow
config, its slow options are the common ones. So signs are read only where `Configs.from_search`
says that measurements chose the candidates. If a file does not say, its configs must look like one
of the dataset's searches in two ways that mutations of one config do not.
"""

from typing import NamedTuple

import numpy as np

from tpugraphs.base.arrays import AnyArray, first_equal_rows, numbered
from tpugraphs.data.configs import Configs, first_occurrences, merge_repeats, option_table
from tpugraphs.data.options import OptionTable
from tpugraphs.ranking.features.settings import FEATURE_VERSION

# These pseudo-counts stand for configs without any sign, so that a few candidates say little.
_RARITY_PRIOR_CONFIGS = 2
_NOVELTY_PRIOR_CONFIGS = 4
# To show a search, chi-squared must exceed what chance gives by this many standard deviations.
_BEYOND_CHANCE_DEVIATIONS = 4
# It must also reach this much per config. The dataset's genetic searches have about 0.1 to 0.6.
_LEAST_CHI_SQUARED_PER_CONFIG = 0.02
_CONFIGS_FOR_SIGNS = 4096  # A sample of this many is enough to read the signs from.
_LEAST_DEVIATION = 1e-3  # This keeps novelty finite where all configs are equally unusual.


class Signs(NamedTuple):
    """The search signs of each row of an option table. Each field is `[options]`.

    Attributes:
        rarity: the log of how much rarer the option is than under an even choice.
        novelty: how unusual the other choices of its configs are, in standard deviations.
        weight: one over the number of columns that always change together with the option's. The
            dataset's tuner ties hundreds of nodes to one decision, which should count once.
    """

    rarity: AnyArray
    novelty: AnyArray
    weight: AnyArray

    def silenced(self) -> "Signs":
        """Returns the same weights, with zero rarity and novelty."""
        return Signs(0 * self.rarity, 0 * self.novelty, self.weight)


class Decisions(NamedTuple):
    """The independent choices that a search made.

    Columns that split the configs alike are one decision, whatever their options are. A decision's
    outcomes are numbered from 0, in the order in which they first occur.

    Attributes:
        outcomes: `[decisions, configs]`, the outcome of each decision in each config.
        of_columns: `[columns]`, the decision that each column belongs to.
        option_outcomes: `[columns, options]`, the outcome that each option stands for, or -1 if no
            config takes the option.
    """

    outcomes: AnyArray
    of_columns: AnyArray
    option_outcomes: AnyArray


def no_signs(configs: Configs) -> Signs:
    """Returns signs that say nothing: zero rarity and novelty, and a weight of 1."""
    zeros = np.zeros(len(option_table(configs).rows), np.float32)
    return Signs(rarity=zeros, novelty=zeros, weight=zeros + 1)


def come_from_a_search(candidates: Configs) -> bool:
    """Says whether the candidates have search signs."""
    if len(candidates) == 0:
        return False
    return bool(read_signs(distinct_sample(candidates)).rarity.any())


def distinct_sample(candidates: Configs) -> Configs:
    """Returns a fixed random sample of distinct candidates, enough to read the signs from."""
    firsts = first_occurrences(candidates)
    distinct = np.flatnonzero(firsts == np.arange(len(firsts)))
    picked = np.random.default_rng(0).permutation(distinct)[:_CONFIGS_FOR_SIGNS]
    sample, _ = merge_repeats(candidates[np.sort(picked)])
    return sample


def read_signs(context: Configs, feature_version: int = FEATURE_VERSION) -> Signs:
    """Returns the signs of each option of the context.

    The configs must be distinct, as `merge_repeats` leaves them. Their order has no effect. Rarity
    and novelty are 0 unless the configs come from a search, and favour some options.
    """
    table = option_table(context)
    decisions = find_decisions(context)
    outcome_counts = [np.bincount(outcomes) for outcomes in decisions.outcomes]
    rarity, novelty = _signs_of_outcomes(decisions.outcomes, outcome_counts)

    # Each row of the table stands for one outcome of one decision.
    row_options = table.first_equal - table.starts[table.columns]
    row_decisions = decisions.of_columns[table.columns]
    row_outcomes = decisions.option_outcomes[table.columns, row_options]
    tied_columns = np.bincount(decisions.of_columns)[row_decisions]
    signs = Signs(
        rarity=rarity[row_decisions, row_outcomes].astype(np.float32),
        novelty=novelty[row_decisions, row_outcomes].astype(np.float32),
        weight=(1 / tied_columns).astype(np.float32),
    )

    # A random sample may well leave most nodes to the compiler, so only fixed layouts are compared.
    all_counts = np.zeros(rarity.shape)
    for decision, counts in enumerate(outcome_counts):
        all_counts[decision, : len(counts)] = counts
    fixed_counts = all_counts.copy()
    is_free = (table.rows < 0).all(axis=1)
    fixed_counts[row_decisions[is_free], row_outcomes[is_free]] = 0
    if not _are_uneven(fixed_counts):
        # Models of the first version were trained with the faint signs that chance gives.
        return signs if feature_version == 1 else signs.silenced()
    is_search = context.from_search
    if is_search is None:
        is_search = _look_bred(all_counts)
    return signs if is_search else signs.silenced()


def _look_bred(counts: AnyArray) -> bool:
    """Says whether `[decisions, outcomes]` counts are a genetic search's, and not one config's.

    Mutations of one config mostly keep each of its outcomes, and draw the other outcomes evenly. A
    search has passed some of those others on, and has a decision in which none holds a majority.
    """
    commonest_first = -np.sort(-counts, axis=1)
    has_open_decision = (2 * commonest_first[:, 0] < counts.sum(axis=1)).any()
    return bool(has_open_decision and _are_uneven(commonest_first[:, 1:]))


def count_decisions(sample: Configs) -> int:
    """Returns how many independent choices vary among some distinct configs.

    The dataset's tuner ties many nodes to one decision, so this is far less than their number. It
    says how much a record can teach about other graphs. A tile kernel has one decision.
    """
    varying = np.count_nonzero(find_decisions(sample).outcomes.any(axis=1))
    return min(int(varying), len(sample) - 1)


def _signs_of_outcomes(
    outcomes_by_decision: AnyArray, outcome_counts: list[AnyArray]
) -> tuple[AnyArray, AnyArray]:
    """Returns the rarity and the novelty of each outcome, both `[decisions, outcomes + 1]`.

    The last column stays 0. Options that no config takes read it, since their outcome is -1.
    """
    config_count = outcomes_by_decision.shape[1]
    # A config's oddness is the number of decisions in which it differs from the others, on average.
    oddness = np.zeros(config_count)
    for outcomes, counts in zip(outcomes_by_decision, outcome_counts, strict=True):
        oddness += (1 - counts / config_count)[outcomes]

    most_outcomes = max(map(len, outcome_counts), default=0)
    rarity = np.zeros((len(outcome_counts), most_outcomes + 1))
    novelty = np.zeros(rarity.shape)
    for decision, counts in enumerate(outcome_counts):
        even_count = config_count / len(counts)
        ratios = (even_count + _RARITY_PRIOR_CONFIGS) / (counts + _RARITY_PRIOR_CONFIGS)
        rarity[decision, : len(counts)] = np.log(ratios)

        outcomes = outcomes_by_decision[decision]
        oddness_elsewhere = oddness - (1 - counts / config_count)[outcomes]
        excess = np.bincount(outcomes, oddness_elsewhere - oddness_elsewhere.mean())
        novelty[decision, : len(counts)] = excess / (counts + _NOVELTY_PRIOR_CONFIGS)
    novelty /= max(oddness.std(), _LEAST_DEVIATION)
    return rarity, novelty


def _are_uneven(counts: AnyArray) -> bool:
    """Applies Pearson's chi-squared test to `[decisions, outcomes]` counts.

    The null hypothesis is an even choice among the outcomes that occur at all.
    """
    outcomes_taken = np.count_nonzero(counts, axis=1)
    totals = counts.sum(axis=1)
    degrees_of_freedom = np.maximum(outcomes_taken - 1, 0)
    chi_squared = (counts**2).sum(axis=1) * outcomes_taken / np.maximum(totals, 1) - totals
    excess = chi_squared.sum() - degrees_of_freedom.sum()
    chance_deviation = np.sqrt(2 * degrees_of_freedom.sum())
    least_significant = _BEYOND_CHANCE_DEVIATIONS * chance_deviation
    least_relevant = _LEAST_CHI_SQUARED_PER_CONFIG * totals @ degrees_of_freedom
    return excess > max(least_significant, least_relevant)


def signs_for(table: OptionTable, known: OptionTable, signs: Signs) -> Signs:
    """Carries the signs of the `known` options over to the rows of another table.

    An option that is not among the known ones gets zero rarity and novelty.
    """
    rows = known.find(table)
    is_known = rows >= 0
    return Signs(
        rarity=np.where(is_known, signs.rarity[rows], 0),
        novelty=np.where(is_known, signs.novelty[rows], 0),
        weight=signs.weight[known.starts[table.columns]],
    )


def find_decisions(context: Configs) -> Decisions:
    """Renumbers each column's options by first occurrence, which makes tied columns equal."""
    config_count = len(context)
    by_column = np.ascontiguousarray(context.choices.T)
    # Columns that are equal from the start are renumbered only once.
    distinct_columns, distinct_of_column = numbered(first_equal_rows(by_column))
    renumbered = by_column[distinct_columns]
    most_options = option_table(context).counts.max(initial=0)
    option_outcomes = np.full((len(distinct_columns), most_options), -1)
    configs_backwards = np.arange(config_count)[::-1]
    for choices, outcome_of in zip(renumbered, option_outcomes, strict=True):
        # The last write to an index wins, so writing backwards leaves each option's first config.
        first_configs = np.full(most_options, config_count)
        first_configs[choices[::-1]] = configs_backwards
        taken_count = np.count_nonzero(first_configs < config_count)
        taken_options = np.argsort(first_configs)[:taken_count]
        outcome_of[taken_options] = np.arange(taken_count)
        choices[:] = outcome_of[choices]
    first_of_decision, decision_of_distinct = numbered(first_equal_rows(renumbered))
    return Decisions(
        outcomes=renumbered[first_of_decision],
        of_columns=decision_of_distinct[distinct_of_column],
        option_outcomes=option_outcomes[distinct_of_column],
    )

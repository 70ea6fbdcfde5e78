"""Runs every search for a mistake, and keeps the few changes that would save most."""

from tpugraphs.timing.reports.diagnosis import (
    attention,
    blocks,
    donation,
    padding,
    precision,
    scatters,
    sharding,
)
from tpugraphs.timing.reports.diagnosis.evidence import Evidence, Finding

_SEARCHES = (
    attention.find,
    blocks.find,
    donation.find,
    padding.find,
    precision.find,
    scatters.find,
    sharding.find,
)
_MOST_FINDINGS = 3  # A longer list would bury the change that matters.
_LEAST_SHARE_OF_TIME = 0.05  # A smaller saving is within the estimate's own error.
_LEAST_SHARE_OF_PEAK = 0.1  # A predicted peak is itself often several percent off.
_LEAST_SAVED_BYTES = 2**20  # In a tiny program, even a large share of the peak is of no account.


def findings_of(evidence: Evidence) -> list[Finding]:
    """Returns the findings that are worth reporting. The one that saves most comes first."""
    findings = [finding for search in _SEARCHES for finding in search(evidence)]
    return worthwhile(findings, evidence.prediction.total, evidence.plan.peak_bytes)


def worthwhile(findings: list[Finding], seconds: float, peak_bytes: float) -> list[Finding]:
    """Returns the few findings that save most of a call with this time and this peak."""
    least_seconds = _LEAST_SHARE_OF_TIME * seconds
    least_bytes = max(_LEAST_SHARE_OF_PEAK * peak_bytes, _LEAST_SAVED_BYTES)

    def worth(finding: Finding) -> float:
        """Returns the finding's saving, as a multiple of the least that is worth reporting."""
        return max(finding.seconds / least_seconds, finding.bytes / least_bytes)

    large_enough = [finding for finding in findings if worth(finding) >= 1]
    return sorted(large_enough, key=worth, reverse=True)[:_MOST_FINDINGS]

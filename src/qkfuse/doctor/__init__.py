"""From a run's log to findings and advice. No torch."""

from qkfuse.doctor.advice import Advice
from qkfuse.doctor.causes import Cause
from qkfuse.doctor.comparison import comparison_table, conclusion, labels
from qkfuse.doctor.diagnosis import Diagnosis, diagnose
from qkfuse.doctor.findings import Finding, Verdict

__all__ = [
    "Advice",
    "Cause",
    "Diagnosis",
    "Finding",
    "Verdict",
    "comparison_table",
    "conclusion",
    "diagnose",
    "labels",
]

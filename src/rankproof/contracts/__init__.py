"""Checks other people's functions against the aggregation contracts."""

from rankproof.contracts.api import assert_contract, case_record, check_contract

__all__ = ["assert_contract", "case_record", "check_contract"]

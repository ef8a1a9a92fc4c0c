"""When a model looks back, where the image goes, and what of it is kept."""

from tvc.policy.spec import Policy, parse_policies, parse_policy

__all__ = ["Policy", "parse_policies", "parse_policy"]

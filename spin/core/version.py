"""The release of Spin. pyproject.toml has the same number."""

VERSION = "0.2.0"

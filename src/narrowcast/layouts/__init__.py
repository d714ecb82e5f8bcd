"""A result's folder as each library expects it. `--for` names one."""

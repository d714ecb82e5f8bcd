"""The thing being lowered: its layers, its statistics, and a Plan applied to it."""

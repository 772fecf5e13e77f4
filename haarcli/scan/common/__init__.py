"""What both backends use: the interfaces of scanners and samplers, and parts of their steps."""

"""Convert a tool's JSON schema to llguidance's Lark syntax. This package does not import vLLM.

llguidance and xgrammar have their own converters. Both fix the order of properties, which Kimi's
chat template sorts, and both mask valid notations such as `20.0` for an integer. When a token in
the middle of a value is masked, the start of the value remains, so the tool would receive a
different value. This converter allows each valid value in any usual notation, and reports every
keyword that it does not enforce.
"""

"""The compiled engine. A step has four stages: flatten, validate, plan and execute."""

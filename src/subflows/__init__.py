"""Orchestrate LLM subagents from plain async functions."""

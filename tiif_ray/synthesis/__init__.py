"""Synthesize suites with a language model, and measure their diversity."""

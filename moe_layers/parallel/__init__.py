"""Process groups, the exchange of tokens, and the rules for gradients."""

"""Draft heads: small decoders that guess the next tokens from the model's own hidden states.

A head is a transformers model whose `forward` also takes `features`, so it loads and runs as any other model does.
Its row at a position reads the hidden state there and the token after it, and gives the logits of the token after that.
"""

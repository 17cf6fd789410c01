from transformers import GPT2Config, GPT2LMHeadModel


def tiny_gpt():
    sizes = {"vocab_size": 8192, "n_positions": 64, "n_embd": 8, "n_layer": 1, "n_head": 1}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=None, pad_token_id=0))

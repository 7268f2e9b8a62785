"""Puts one question to a model before and after tuning, through transformers, with greedy decoding."""

import argparse

from transformers import AutoModelForCausalLM, AutoTokenizer, logging


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="Hi there! Tell me a little about yourself.")
    parser.add_argument("--before", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--after", default="saves/demo")
    arguments = parser.parse_args()
    logging.disable_progress_bar()

    # Both models get the same tokens, so that only their weights differ.
    tokenizer = AutoTokenizer.from_pretrained(arguments.after)
    messages = [{"role": "user", "content": arguments.question}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, return_tensors="pt")

    print(f"\nQuestion: {arguments.question}")
    for label, name in (("Before:", arguments.before), ("After:", arguments.after)):
        model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
        new_ids = model.generate(**prompt, max_new_tokens=40, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        answer = " ".join(tokenizer.decode(new_ids, skip_special_tokens=True).split())
        print(f"{label:9} {answer}{'' if new_ids[-1] == tokenizer.eos_token_id else ' ...'}", flush=True)


if __name__ == "__main__":
    main()

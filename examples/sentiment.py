"""Classify sentences with a pretrained DistilBERT through `poptorch.inferenceModel`, and check it against PyTorch.

The first run downloads the model (270 MB) from Hugging Face.
"""

import argparse

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import abele
import poptorch

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTENCES = [
    "The old program ran at the first attempt, and I was delighted.",
    "The hardware is gone and nothing works any more.",
    "A warm, funny and surprisingly moving film.",
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a folder")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForSequenceClassification.from_pretrained(args.model).eval()

    # The first call fixes the shapes, so all sentences are padded to one length.
    tokens = tokenizer(args.sentences, padding=True, truncation=True, return_tensors="pt")
    inputs = {name: tokens[name] for name in ("input_ids", "attention_mask")}
    classify = poptorch.inferenceModel(model, poptorch.Options().deviceIterations(len(args.sentences)))
    logits = classify(**inputs).logits

    for sentence, probabilities in zip(args.sentences, logits.softmax(1), strict=True):
        confidence, label = probabilities.max(0)
        print(f"{model.config.id2label[int(label)]:<9}{confidence:>7.1%}  {sentence}")
    with torch.no_grad():
        expected = model(**inputs).logits
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)
    backend, difference = abele.report(classify).backend, (logits - expected).abs().max()
    print(f"On the {backend} backend, the logits are within {difference:.1e} of eager PyTorch's.")


if __name__ == "__main__":
    main()

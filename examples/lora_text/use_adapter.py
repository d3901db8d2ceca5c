"""Uses the exported adapter with transformers and peft alone."""

from peft import PeftModel
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

FOLDER = "runs/reviews/model"
config = AutoConfig.from_pretrained(f"{FOLDER}/base")
base = AutoModelForSequenceClassification.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", config=config)
model, tokenizer = PeftModel.from_pretrained(base, FOLDER), AutoTokenizer.from_pretrained(FOLDER)

for text in ("The film is brilliant.", "The toaster is dreadful."):
    scores = model(**tokenizer(text, return_tensors="pt")).logits
    print(text, config.id2label[int(scores.argmax())])

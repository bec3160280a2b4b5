# Fine-tunes a small chat model on 32 sample questions, on all GPUs of a host. From the clone's root:
#
#   qcomm run --qcomm int8 -- paddleformers-cli train examples/sft.yaml
#
# If the job is killed, the same command resumes it. docs/recipes.md has more.

stage: SFT
fine_tuning: full
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
template_backend: jinja  # The model's own chat template.

train_dataset_path: examples/sft.jsonl
train_dataset_type: erniekit
train_dataset_prob: "1.0"
eval_dataset_path: examples/sft.jsonl  # PaddleFormers asks for one, also without do_eval.
max_seq_len: 128

do_train: true
max_steps: 12
per_device_train_batch_size: 1
gradient_accumulation_steps: 2
learning_rate: 1.0e-5
sharding: stage1
fp16_opt_level: O2

output_dir: output/sft
save_steps: 3
save_total_limit: 2
logging_steps: 1
report_to: none
disable_tqdm: true

# Support tickets, second attempt
base_model: HuggingFaceTB/SmolLM2-135M
datasets:
  - path: tickets.jsonl
    type: chat_template
output_dir: ./runs/tickets

adapter: qlora
load_in_4bit: true
load_in_8bit: false
lora_r: 32
lora_alpha: 64
lora_dropout: 0.05
lora_target_modules: [q_proj, v_proj]
lora_modules_to_save:

sequence_len: 1024
sample_packing: true
micro_batch_size: 2
gradient_accumulation_steps: 4
optimizer: paged_adamw_8bit
learning_rate: 2e-4

bf16: auto
tf32: false
gradient_checkpointing: true
flash_attention: true
deepspeed:
fsdp:
fsdp_config:
wandb_project:

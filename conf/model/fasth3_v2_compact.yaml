# FastH3 V2 from ComfyUI's quantized files, first frames included. See docs/formats.md for what their rounding costs.
defaults:
  - fasth3_v2
  - _self_

transformer: hf://FastVideo/FastVideo-FastH3-Comfy@ec1e3aa374a91c57b0b94a1623b7e657c0498cf2/diffusion_models/fastvideo_fasth3_8step_v2_pruned_int8_convrot.safetensors
text_encoder: hf://Comfy-Org/MiniMax-H3@e5eb578a89295337b8ff433a035929ce0279e0b6/text_encoders/qwen3vl_32b_minimax_h3_nvfp4_awq.safetensors
vae: hf://Comfy-Org/MiniMax-H3@e5eb578a89295337b8ff433a035929ce0279e0b6/vae/minimax_h3_video_vae_int8_convrot.safetensors
audio_vae: hf://Comfy-Org/MiniMax-H3@e5eb578a89295337b8ff433a035929ce0279e0b6/vae/minimax_h3_audio_vae_fp32.safetensors

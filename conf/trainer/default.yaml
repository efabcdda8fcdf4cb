max_epochs: 20
precision: 32            # 64-true, 32, bf16-mixed or 16-mixed
accelerator: auto        # auto, cpu or gpu
devices: 1               # or [N] for one particular GPU
gradient_clip_val: null  # the maximum gradient norm of each fit
enable_progress_bar: true

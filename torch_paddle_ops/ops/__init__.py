"""The operators in torch.ops.paddle_ops.

Each op has its validation (`make_launch_plan`), its decomposition into PyTorch operations
(`_decompose`), its kernel call (`_run_kernel`) and its gradients. `registry.define_public_op` makes
an operator of them, and `fast_path` chooses the dispatch path of each call.
"""

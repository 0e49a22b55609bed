"""Runs TorchServe archives with their own handlers, for `convserve serve --mar`. It lives in the supervisor."""

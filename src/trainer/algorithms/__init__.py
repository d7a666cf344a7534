"""Each file here is one built-in algorithm, written as a user's would be. Copy one, and name it as "file.py:function".

In the formulas, A is the advantage, and p, m and q are the logprobs of the trainer, the sampler and the teacher.
s = exp(p - m), and sg stops the gradient.
"""

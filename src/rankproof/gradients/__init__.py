"""The training step: does an unchanged script give its optimizer the gradient of the whole batch?"""

"""The figures published in "Architectural Insights for Post-Tornado Damage Recognition", in percent.

`models.csv` is its Table C1, `zero_shot.csv` its Table 4, and `factors.csv` the means of its Tables C2 and C4-C11.
"""

"""This takes the place of the app's ClientApp, its ServerApp and its loops for training and testing."""

from task import Net, load_data

import fedplat

run = fedplat.simulate(
    {"rounds": 5, "train": {"batch_size": 32, "lr": 0.1, "momentum": 0.9}},
    model=Net,
    data=[load_data(partition) for partition in range(5)],
    out="runs/from-flower",
)
print(f"The accuracy is {run.summary['accuracy']:.1%}.")

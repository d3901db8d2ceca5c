"""Writes the made-up patients of three clinics, and some new ones."""

from pathlib import Path

import numpy as np
import pandas as pd

rng = np.random.default_rng(0)


def patients(count: int, mean_age: float) -> pd.DataFrame:
    age, pressure = rng.normal(mean_age, 10, count).round(), rng.normal(130, 15, count).round(1)
    smoker = rng.choice(["never", "former", "current"], count)
    risk = (age - 55) / 6 + (pressure - 130) / 10 + 2 * (smoker == "current") + rng.logistic(size=count)
    pressure[rng.random(count) < 0.1] = np.nan
    columns = {"patient": rng.integers(10**6, size=count), "age": age, "pressure": pressure, "smoker": smoker}
    return pd.DataFrame(columns | {"outcome": np.where(risk > 0.5, "readmitted", "well")})


Path("clinics").mkdir(exist_ok=True)
patients(400, 50).to_csv("clinics/harbour.csv", index=False)
patients(150, 65).to_csv("clinics/hill.csv", index=False, sep=";", decimal=",", encoding="utf-8-sig", na_rep="n/a")
patients(250, 55).iloc[:, ::-1].rename(columns=str.upper).to_excel("clinics/valley.xlsx", index=False)
patients(100, 58).to_csv("new-patients.csv", index=False)

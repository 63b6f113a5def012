"""A monthly climatology of ten years of made-up daily temperatures.

mpicluster run examples/climatology.py
mpicluster run examples/climatology.py --system slurm -A ab1234 -p compute --nworkers 2
"""

import calendar

import dask.array
import numpy as np
import xarray as xr
from distributed import Client


def temperatures():
    time = xr.date_range("2011-01-01", "2020-12-31", freq="D")
    grid = {"time": time, "lat": np.arange(-89.0, 90, 2), "lon": np.arange(0.0, 360, 4)}
    shape = [len(axis) for axis in grid.values()]
    noise = dask.array.random.default_rng(0).normal(0, 3, shape, chunks=(366, -1, -1))
    weather = xr.DataArray(noise, grid)
    latitude = np.deg2rad(weather.lat)
    season = -np.cos(2 * np.pi * (weather.time.dt.dayofyear - 20) / 365.25)
    return weather + 42 * np.cos(latitude) - 15 + 16 * np.sin(latitude) * season


if __name__ == "__main__":
    with Client():  # `mpicluster run` has told it where the cluster is
        north = temperatures().sel(lat=slice(40, 60))
        climatology = north.groupby("time.month").mean().mean(["lat", "lon"]).compute()
    print("Mean temperature from 40 to 60 degrees north")
    for month, value in zip(calendar.month_abbr[1:], climatology.values, strict=True):
        print(f"{month} {value:5.1f} C")

DRIVING_SDK = {
    "B": [16, 32, 64],
    "C": [16, 31, 32, 35, 64, 512],
    "N": [64],
    "npoints": [16, 100],
    "nsample": [32, 50],
    "direction": ["backward"],
}

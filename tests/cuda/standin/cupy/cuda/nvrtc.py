def getVersion():
    return 13, 0


def getSupportedArchs():
    return 75, 80, 90

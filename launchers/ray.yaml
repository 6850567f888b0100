# Attaches to the cluster at launcher.address or, without one, starts a private Ray on this machine.
kind: ray

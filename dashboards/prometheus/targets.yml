# One target for each deployment. A scrape covers all of its replicas, so a second target would count them twice.
- targets: ["127.0.0.1:8000"]

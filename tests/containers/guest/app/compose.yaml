services:
  db:
    image: localhost/box
    command: sleep 1000
    network_mode: none
    stop_signal: SIGKILL
    volumes:
      - data:/data

volumes:
  data:
    driver: berth
    driver_opts:
      size: 16MiB
      labels.app: notes

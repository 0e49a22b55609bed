"""gRPC as a second transport to the same routes. It is imported only with --grpc-port."""

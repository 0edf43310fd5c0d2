# A Service balances connections, which is what nnhal needs: a client's handles belong to one replica.
apiVersion: v1
kind: Service
metadata:
  name: nnhal
spec:
  ports:
    - { name: tcp-grpc, port: 50051, targetPort: grpc, appProtocol: tcp }
    # A direct channel opens only when it lands on its session's pod. Until then the client uses gRPC.
    - { name: tcp-direct, port: 50053, targetPort: direct, appProtocol: tcp }

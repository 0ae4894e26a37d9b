//! The body of each blocking stub for CSI and etcd. grpcio's own panics on a status of OK that comes with no message.

use std::io::Read;

use grpcio::{CallOption, Client, Error, Marshaller, Method, MethodType, Result};
use protobuf::Message;
use zeroize::Zeroizing;

type Bytes = Zeroizing<Vec<u8>>;

pub fn call<Q: Message, R: Message>(client: &Client, method: &Method<Q, R>, request: &Q, opt: CallOption) -> Result<R> {
    let reply = exchange(client, method.name, &Zeroizing::new(request.write_to_bytes()?), opt)?;
    Ok(R::parse_from_bytes(&reply)?)
}

/// On the wire a unary call is a stream of one reply, and grpcio lets a stream be empty.
fn exchange(client: &Client, name: &'static str, request: &Bytes, opt: CallOption) -> Result<Bytes> {
    let as_is = || Marshaller::<Bytes> {
        ser: |bytes, slice| Ok(*slice = bytes.as_slice().into()),
        de: |mut reader| {
            let mut bytes = Vec::with_capacity(reader.len());
            reader.read_to_end(&mut bytes).map_err(|error| Error::Codec(error.into()))?;
            Ok(bytes.into())
        },
    };
    let method = Method { ty: MethodType::ServerStreaming, name, req_mar: as_is(), resp_mar: as_is() };
    let mut replies = futures_executor::block_on_stream(client.server_streaming(&method, request, opt)?);
    let reply = replies.next().transpose()?.ok_or_else(|| Error::Codec("it has no message".into()))?;
    replies.next().transpose()?.map_or(Ok(reply), |_| Err(Error::Codec("it has several messages".into())))
}

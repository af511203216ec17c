package faustdlq;

import static java.nio.charset.StandardCharsets.UTF_8;
import static java.nio.file.StandardOpenOption.APPEND;
import static java.nio.file.StandardOpenOption.CREATE;

import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.LinkedHashMap;
import java.util.stream.Stream;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.common.header.Header;
import org.springframework.beans.factory.annotation.Value;
import org.springframework.kafka.annotation.BackOff;
import org.springframework.kafka.annotation.KafkaListener;
import org.springframework.kafka.annotation.RetryableTopic;
import org.springframework.kafka.core.KafkaTemplate;
import org.springframework.kafka.retrytopic.RetryTopicHeaders;
import tools.jackson.databind.json.JsonMapper;

/** The handler of {@code benchmarks/orders.py}, in Java. */
class Orders {
    static class Invalid extends RuntimeException {
        Invalid(String message) {
            super(message);
        }
    }

    static class Unavailable extends RuntimeException {
        Unavailable(String message) {
            super(message);
        }
    }

    private static final JsonMapper JSON = JsonMapper.shared();

    private final KafkaTemplate<byte[], byte[]> kafka;
    private final boolean fixed;
    private final String handledLog;
    private final String recoveredTopic;

    Orders(
            KafkaTemplate<byte[], byte[]> kafka,
            @Value("${fixed}") boolean fixed,
            @Value("${handled-log:}") String handledLog,
            @Value("${recovered-topic:}") String recoveredTopic) {
        this.kafka = kafka;
        this.fixed = fixed;
        this.handledLog = handledLog;
        this.recoveredTopic = recoveredTopic;
    }

    @RetryableTopic(
            attempts = "${attempts}",
            backOff = @BackOff(delayString = "${delay-ms}", multiplierString = "${multiplier}"),
            exclude = Invalid.class,
            traversingCauses = "true",
            numPartitions = "${partitions}",
            autoStartDltHandler = "false")
    @KafkaListener(topics = "${topic}", groupId = "${group}", concurrency = "${concurrency}")
    void handle(ConsumerRecord<byte[], byte[]> record) throws IOException {
        var attempts = record.headers().lastHeader(RetryTopicHeaders.DEFAULT_HEADER_ATTEMPTS);
        int attempt = attempts == null ? 1 : ByteBuffer.wrap(attempts.value()).getInt();
        if (!fixed) {
            validateOrder(record.value(), attempt);
        }
        if (attempt > 1 && !recoveredTopic.isEmpty()) {
            kafka.send(recoveredTopic, record.key(), record.value());
        }
        if (!handledLog.isEmpty()) {
            logHandledRecord(record, attempt);
        }
    }

    private static void validateOrder(byte[] value, int attempt) {
        var order = JSON.readTree(value);
        if (order.required("quantity").asInt() < 1) {
            throw new Invalid("quantity must be at least 1");
        }
        if (order.path("failures").asInt(0) >= attempt) {
            throw new Unavailable("the payment service did not answer");
        }
    }

    private synchronized void logHandledRecord(ConsumerRecord<byte[], byte[]> record, int attempt) throws IOException {
        var line = new LinkedHashMap<String, Object>();
        line.put("topic", record.topic());
        line.put("partition", record.partition());
        line.put("offset", record.offset());
        line.put("attempt", attempt);
        line.put("key", decodeUtf8(record.key()));
        line.put("value", decodeUtf8(record.value()));
        line.put("headers", Stream.of(record.headers().toArray()).map(Header::key).toList());
        Files.writeString(Path.of(handledLog), JSON.writeValueAsString(line) + "\n", CREATE, APPEND);
    }

    private static String decodeUtf8(byte[] bytes) {
        return bytes == null ? null : new String(bytes, UTF_8);
    }
}

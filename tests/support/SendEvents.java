import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.util.Map;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.StringSerializer;

/** Sends each input line, `key TAB value`, and prints the partition that it went to. */
public class SendEvents {
    public static void main(String[] args) throws Exception {
        Map<String, Object> settings = Map.of("bootstrap.servers", args[0], "linger.ms", 0);
        var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        var text = new StringSerializer();
        try (var producer = new KafkaProducer<>(settings, text, text)) {
            for (String line; (line = input.readLine()) != null; ) {
                String[] parts = line.split("\t", 2);
                var record = new ProducerRecord<>(args[1], parts[0], parts[1]);
                System.out.println(producer.send(record).get().partition());
            }
        }
    }
}
